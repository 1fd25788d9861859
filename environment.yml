# The toolchain and C++ dependencies that ./dev installs.
name: tensorlend
channels:
  - conda-forge
dependencies:
  - gxx_linux-64=12
  - sysroot_linux-64=2.28
  - cmake>=4
  - ninja
  - ccache
  - clang-tools=22
  - clang-22 # For its headers, which clang-tidy needs.
  - python=3.12
  - uv
  - nanobind=2.12
  # Later builds of these two need a newer libstdc++ than Debian 12 and
  # Ubuntu 22.04 have, and the Python extension would not import there.
  - libgrpc=1.73.1=*_0
  - re2=2024.07.02
  - dlpack=1.3
  - onnxruntime-cpp=1.24.2=*cpu
  - nlohmann_json=3.12
  - cli11=2
  - prometheus-cpp=1
  - zlib
  - gtest=1.17
  - gmock=1.17
  - benchmark=1.9
  - buf=1
  - grpcurl
  - cuda-driver-dev=13
  - cuda-cudart-dev=13
  - patchelf
