"""Named structures, such as organs and tumours, and the files that hold them. For --segments.

names    the argument, and which structures it asks for
files    which of a tree's files hold structures
pairing  which case each of them belongs to, and what a file for one organ calls it
offers   arranges the images into cases, and lists the structures of each
masks    with the flag, gives each case the files that its mask is to be built from
hints    without the flag, says what it could take
"""
