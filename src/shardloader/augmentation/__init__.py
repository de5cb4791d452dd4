"""Random changes to samples, made while they are read or on the device.

augment   the user's description, which holds a checked `recipe` of steps
steps/    one file for each step: its argument, its draw, its torch form and its kernel
kinds     whether a field is sampled as an image, a picture or a mask
layout    a recipe, fitted to the fields of some samples
plan      what a batch's `draws` make of it, with the spatial steps composed by `geometry`
regions   which box of each stored sample a plan shows
reading   carries a plan out on the CPU, from those boxes into given memory, through `cpu`
batches   carries it out on a batch, on any device
taps      resamples along the axes, for `spacing=`
"""
