"""CPU kernels, one family to a file. They trust their arguments: `ops` checks them."""
