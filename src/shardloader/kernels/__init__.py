"""Inner loops that Numba compiles, if it is installed. Their callers have a way without it.

compiling    makes a `Kernel` of a plain function, and shares the compiled code between processes
loops        the kernels that gather voxels from all over an array. Importing it imports Numba
moments      the mean and the deviation, which several steps of augmentation need
transposing  brings a volume's last axis to the front, for Slices
"""
