"""Saving a model as numbers and names, and loading it again. ``docs/saving.md`` has the format.

A model becomes a *record*: dictionaries and lists of numbers, text, arrays and tables, named for
what they mean. Only the three ``*_records`` modules know how the models keep these inside.

=================  ====================================================================
``save_and_load``  The two public functions
``archive``        A record as a file
``probes``         The check that the user's functions still give the same results
``ode_checks``     The points at which that check calls an ODE's functions
``*_records``      A model as a record, and back
``keys``           A dataclass as an entry of a record, whatever its fields are called
``old_pickles``    Reading a pickle of release 0.1.0
``migration``      The model in such a pickle as a record
=================  ====================================================================
"""
