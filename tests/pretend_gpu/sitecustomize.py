"""With this folder on PYTHONPATH, every Python process has two pretend CUDA devices."""

import pretend_cuda

pretend_cuda.install()
