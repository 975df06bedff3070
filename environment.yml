# conda env create -f environment.yml && conda activate hybriduq && python run_all.py
#
# conda-forge supplies the compiled packages; pip adds the rest of pyproject.toml's list.
name: hybriduq
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pytorch-cpu=2.13
  - numpy
  - scipy
  - scikit-learn
  - pandas
  - matplotlib-base
  - pip
  - pip:
      - --editable .[notebooks]
