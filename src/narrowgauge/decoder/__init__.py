"""The ops between a decoder's products: norms, routing and sampling. They are internal, and check nothing.

Their kernels read norms' and routers' weights early, so an ordinary launch must follow any write to those.
"""
