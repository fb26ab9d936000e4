"""`latentsmith ui`: pages over the public functions and the files that they write. It imports no torch."""
