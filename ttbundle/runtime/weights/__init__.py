"""A bundle's weights. `locate` says where they are, and `prepare.ensure` puts them there."""

from ttbundle.runtime.weights.folders import Located, locate

__all__ = ["Located", "locate"]
