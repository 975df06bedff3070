"""What the user says about the model.

`arguments` checks the constructor's arguments, and `priors` reads the distributions among them.
`user_functions` calls the user's equations, with matrix `products` in double precision. A `formula`
is a law that has taken a network's place.
"""
