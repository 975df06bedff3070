"""The parts of `HybridODE`.

Start with `model`, which is the class that users see, and `equations`, which says what a hybrid
differential equation is. The packages follow the course of the work:

1. `definition` checks the model's arguments, and calls the user's equations.
2. `data` reads the tables.
3. `learned` puts a network into the equations.
4. `estimation` fits the parameters and the network.
5. `inference` says how far the fit can be trusted. `fit_results`, `report` and `figures` show it.
6. `simulation` predicts with the fitted model, for the runs that `predictor` reads from a call.
7. `doe` chooses the next experiment, and `laws` finds a formula that can take the network's place.

Four engines are private: `_solve` holds the solvers, `_search` looks for the best mechanistic fit,
`_ensemble` trains and checks a hybrid's networks, and `_laws` searches among formulas.

Arrays of states have shape ``(n_states, n_points)``. A point is whatever is evaluated side by side:
the members of a batch, the times of a record, or copies for finite differences.
"""
