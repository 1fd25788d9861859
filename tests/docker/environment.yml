# What `./dev docker-test` installs.
channels:
  - conda-forge
dependencies:
  - docker-compose=5
