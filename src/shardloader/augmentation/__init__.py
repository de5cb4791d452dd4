"""Random changes to samples, made while they are read or on the device.

`augment` describes them, `draws` computes each sample's parameters, and `geometry` composes the
spatial steps into one map. `compiled` and `torch_ops` are the two back ends that do the work, for
`reading` (a stored sample into given memory) and `batches` (a batch on any device).
"""
