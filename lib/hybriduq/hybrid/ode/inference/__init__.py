"""How far a fit can be trusted.

`laplace` gives the covariance of the fitted quantities, for the noise that the residuals show.
`marginals` turns it into inputs for an analysis. `profiles` traces the likelihood of one parameter,
by `refitting` the others.
"""
