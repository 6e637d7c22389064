import numpy

print("The sum is", numpy.arange(10).sum())
