# conda env create -f environment.yml && conda activate fuselab && make sweep PYTHON=python
# Python and the compilers come from conda-forge; the rest from pip, at the locked versions.
name: fuselab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - make
  - ninja
  - gxx=13
  - binutils
  - libseccomp
  - cuda-version=13.0  # as torch's own
  - cuda-nvcc
  - cuda-cudart-dev
  - cuda-nvdisasm  # for the tests
  - pip:
      - --constraint constraints.txt
      - --editable .[dev]
