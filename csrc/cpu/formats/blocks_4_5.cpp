// GGUF's types of 4 and 5 bits.
#include "cpu/formats/blocks.h"

using namespace exq;

EXQ_API const Format* exq_format_q4_1(const ExqWeights*) { return &kBlocks<BlockSpan<4, 32>, 0, 1>; }
EXQ_API const Format* exq_format_q4_k(const ExqWeights*) { return &kBlocks<BlockSpan<4, 32>, 0, -1>; }
EXQ_API const Format* exq_format_q5_0(const ExqWeights*) { return &kBlocks<BlockSpan<5, 32>, 16>; }
EXQ_API const Format* exq_format_q5_1(const ExqWeights*) { return &kBlocks<BlockSpan<5, 32>, 0, 1>; }
EXQ_API const Format* exq_format_q5_k(const ExqWeights*) { return &kBlocks<BlockSpan<5, 32>, 0, -1>; }
