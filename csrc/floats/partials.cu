// Libraries do not link each other, so this one has its own copy.
#include "matmul/partials.cu"
