"""NVIDIA GPUs: the same equations as PTX, launched as CUDA graphs through CuPy."""
