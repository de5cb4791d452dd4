"""What to read, as pure arithmetic: order, ranks' shares and patch positions."""
