"""The Hopper back end: Gluon kernels for sm_90, and the parts that they share.

Most kernels are persistent, with one CTA on each SM, and warp-specialised. Producer warps copy
tiles into shared memory, consumer warpgroups compute, and pipelines (pipeline.py) join them. Each
gets only the registers that its job needs. Gluon is imported on the back end's first use.
"""
