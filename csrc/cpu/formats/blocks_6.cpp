// GGUF's type of 6 bits, which most files have somewhere.
#include "cpu/formats/blocks.h"

using namespace exq;

EXQ_API const Format* exq_format_q6_k(const ExqWeights*) { return &kBlocks<BlockSpan<6, 16>, 32>; }
