// GGUF's types whose codes index a table.
#include "cpu/formats/blocks.h"

using namespace exq;

EXQ_API const Format* exq_format_iq4_nl(const ExqWeights*) { return &kBlocks<BlockSpan<4, 32, 1>>; }
EXQ_API const Format* exq_format_iq4_xs(const ExqWeights*) { return &kBlocks<BlockSpan<4, 32, 1>>; }
EXQ_API const Format* exq_format_iq_low(const ExqWeights*) { return &kBlocks<BlockSpan<4, 16, 8>>; }
