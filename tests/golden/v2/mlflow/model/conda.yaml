channels:
- conda-forge
dependencies:
- python=3.11.7
- pip<=23.2.1
- pip:
  - mlflow==3.18.2
  - kerchive==0.1.0
  - keras==3.16.0
  - numpy==2.4.6
  - torch==2.13.0
name: mlflow-env
