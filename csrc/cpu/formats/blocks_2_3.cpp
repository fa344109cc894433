// GGUF's types of 2 and 3 bits.
#include "cpu/formats/blocks.h"

using namespace exq;

EXQ_API const Format* exq_format_q2_k(const ExqWeights*) { return &kBlocks<BlockSpan<2, 16>, 0, -1>; }
EXQ_API const Format* exq_format_q3_k(const ExqWeights*) { return &kBlocks<BlockSpan<3, 16>, 4>; }
