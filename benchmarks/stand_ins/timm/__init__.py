"""Lets nnU-Net import all of its trainers where timm, which needs torchvision, is not installed."""
