"""The ops: each has its record, its checks and its public function. Kernels are in `backends`."""
