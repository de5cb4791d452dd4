"""The kernel that resamples a box along one axis after another."""

from numpy import float32, uint64

from shardloader.kernels.compiling import kernel
from shardloader.schema import Array


@kernel(
    "in {voxel}[1], int32[1], uint32[2], float32[2], uint32[2], float32[2], uint32[2], float32[2], "
    "float32[2], float32[1], float32[3]"
)
def weigh(
    source: Array,
    strides: Array,
    planes: Array,
    plane_weights: Array,
    rows: Array,
    row_weights: Array,
    columns: Array,
    column_weights: Array,
    plane: Array,
    row: Array,
    out: Array,
) -> None:
    """Along each axis, voxel i is the sum over t of weights[t, i] times the voxel indices[t, i].

    `plane` and `row` are working memory of the source's height and width. They stay in the cache.
    """
    height, width = uint64(plane.shape[0]), uint64(plane.shape[1])
    count = uint64(out.shape[2])
    for i in range(out.shape[0]):
        for y in range(height):
            for z in range(width):
                plane[y, z] = 0
            for t in range(len(planes)):
                weight = plane_weights[t, i]
                start = uint64(planes[t, i]) * uint64(strides[0]) + y * uint64(strides[1])
                if weight != 0:
                    for z in range(width):
                        plane[y, z] += weight * float32(source[start + z])
        for j in range(out.shape[1]):
            for z in range(width):
                row[z] = 0
            for t in range(len(rows)):
                weight, taken = row_weights[t, j], uint64(rows[t, j])
                if weight != 0:
                    for z in range(width):
                        row[z] += weight * plane[taken, z]
            for k in range(count):
                out[i, j, k] = column_weights[0, k] * row[columns[0, k]]
            for t in range(1, len(columns)):
                for k in range(count):
                    out[i, j, k] += column_weights[t, k] * row[columns[t, k]]
