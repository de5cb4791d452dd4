"""What a field is, and what follows from that. No other code goes by a field's name or shape.

guess        settles each Field once: at conversion, or when an older folder is opened
doubts       the warnings for where the data contradicts a guess
grid         which fields move together
labelled     which voxels of a mask are labelled, and with which class
coordinates  how points and boxes follow their image
matching     lines up the channels and classes of two folders by name
names        what the words in a name suggest
spacing      the grid that a volume has at another voxel size
"""
