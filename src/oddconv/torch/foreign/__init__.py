"""Other libraries' functions and `forward` methods, on our kernels.

`accelerate` gives these methods to the layers of a built model, and `oddconv.compat` puts them into the libraries
themselves. None of those libraries is imported here.
"""
