"""What the notebooks and ``run_all.py`` share. It needs the ``notebooks`` extra."""
