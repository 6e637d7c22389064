from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

setup(
    name="scale",
    version="1.0",
    install_requires=["torch"],
    packages=["scale"],
    ext_modules=[CUDAExtension("scale.kernel", ["kernel.cu"])],
    cmdclass={"build_ext": BuildExtension},
)
