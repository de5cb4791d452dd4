"""Inner loops that are compiled, if Numba is installed. Their callers have a way without it.

compiling    makes a `Kernel` of a plain function, and shares the compiled code between processes
intrinsics   vector instructions that kernels share. It imports Numba, and so do the next five
volumes      turns, zooms and deforms a volume
upright      zooms a volume that is not turned
planes       turns, zooms and deforms many 2D samples at once
pictures     resizes pictures
unpacking    puts a decoded chunk into its box
separable    resamples along one axis after another, for `spacing=`
values       measures and rescales, for the intensity steps
mirroring    copies rows backwards
transposing  brings a volume's last axis to the front, for Slices
streaming    copies large batches past the cache
strides      shows a strided array to a kernel as one run of memory
"""
