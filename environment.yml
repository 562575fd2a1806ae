# conda env create -f environment.yml && conda activate gemm-workbench && gemm-workbench lab
# For an NVIDIA GPU, then: pip install -e ".[cuda]"
name: gemm-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - c-compiler
  - anywidget>=0.9
  - charset-normalizer>=3.3
  - ipywidgets>=8.1
  - jinja2>=3.1
  - jupyterlab>=4.2
  - ml_dtypes>=0.5
  - nbconvert>=7.16
  - numpy>=1.26
  - openpyxl>=3.1
  - pandas>=2.2
  - papermill>=2.6
  - platformdirs>=4
  - plotly>=6.1
  - psutil>=5.9
  - pyarrow>=15
  - pygments>=2.15
  - pyyaml>=6
  - rich>=13
  - scikit-learn>=1.4
  - scipy>=1.11
  - threadpoolctl>=3.1
  - tqdm>=4.66
  - typer>=0.16
  - distributed>=2024.8
  - hypothesis>=6.100
  - pytest>=8
  - pytest-timeout>=2.3
  - pytest-xdist>=3.8
  - pip
  - pip:
      - pyjson5>=1.6.9
      - -e .[compilers]
