#!/bin/sh
# Makes an environment in which vLLM serves on an x86 CPU, so that --backend vllm can be tested without a GPU.
#
#     scripts/build_vllm_cpu.sh FOLDER
#     TEST_VLLM=FOLDER pytest tests/models/backends/test_real_servers.py
#
# PyPI's vLLM has no CPU kernels, so the AVX2 ones are compiled from its source. They are built without oneDNN, whose
# source is not on PyPI; vLLM then multiplies with PyTorch. It needs g++ 12.3 or later (CXX) and libnuma's headers.
set -eu
version=0.30.0
python3 -m venv "${1:?Name the folder for the environment.}"
folder=$(cd "$1" && pwd)
python="$folder/bin/python"
source="$folder/vllm-$version"

archive=$(curl -fsSL https://pypi.org/simple/vllm/ | grep -o "href=\"[^\"]*vllm-$version.tar.gz" | cut -d'"' -f2)
case "$archive" in http*) ;; *) archive="https://pypi.org$archive" ;; esac
[ -d "$source" ] || curl -fsSL "$archive" | tar -xz -C "$folder"
"$python" -m pip install -q --no-compile torch==2.14.1 torchvision==0.29.1 numba num2words \
    -r "$source/requirements/common.txt"
"$python" -m pip install -q --no-compile --no-deps "vllm==$version"

packages=$("$python" -c "import sysconfig; print(sysconfig.get_path('purelib'))")
headers=$("$python" -c "import sysconfig; print(sysconfig.get_path('include'))")
cd "$source/csrc"
(cd cpu && "$python" generate_cpu_attn_dispatch.py)
sed -i 's/^#if defined(__AVX512F__) || defined(__AVX2__) || *\\$/#if 0 \&\& \\/' cpu/torch_bindings.cpp
flags="-std=c++20 -O2 -fPIC -fopenmp -mavx2 -mf16c -DVLLM_CPU_EXTENSION -I. -I$headers ${CXXFLAGS:-}"
flags="$flags -I$packages/torch/include -I$packages/torch/include/torch/csrc/api/include"
objects=""
for name in cpu/sgl-kernels/fla cpu/cpu_fused_moe cpu/utils cpu/spec_decode_utils cpu/cpu_attn cpu/mamba_cpu \
    cpu/torch_bindings cpu/activation cpu/layernorm cpu/mla_decode cpu/pos_encoding moe/dynamic_4bit_int_moe_cpu; do
    objects="$objects $name.o"
done
make -j "$(nproc)" CXX="${CXX:-g++}" CXXFLAGS="$flags" $objects
${CXX:-g++} -shared -fopenmp $objects ${LDFLAGS:-} -L"$packages/torch/lib" -Wl,-rpath,"$packages/torch/lib" \
    -ltorch -ltorch_cpu -lc10 -lnuma -o "$packages/vllm/_C_AVX2.abi3.so"
echo "Serve with: VLLM_TARGET_DEVICE=cpu python app.py --backend vllm --vllm $folder --gpus cpu"
