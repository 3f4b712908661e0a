# conda env create -f environment.yml && conda activate stratformer
#
# conda-forge picks a CUDA build of torch, with Triton, where it finds a driver. The kernels are built with the
# system's C++ compiler; if there is none, add cxx-compiler to this list.
name: stratformer
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - setuptools>=77
  - pytorch>=2.8
  - pytorch_scatter
  - numpy>=1.26
  - scipy>=1.11.4
  - lightning>=2.6
  - torchmetrics>=1.6
  - hydra-core>=1.3,<1.4
  - laspy>=2.6.1
  - lazrs-python
  - filelock>=3.12
  - pyyaml>=6
  - tqdm>=4.66
  - psutil>=5.9
  - pydantic>=2.8
  - platformdirs>=4
  - joblib>=1.3
  - pyproj>=3.6
  - charset-normalizer>=3.3
  - rasterio>=1.3
  - shapely>=2.0
  - pip:
      - -e .[test]
