#ifndef TESTS_SUPPORT_RANDOM_EXAMPLE_H_
#define TESTS_SUPPORT_RANDOM_EXAMPLE_H_

#include <cstdint>

#include "tests/support/example.h"

namespace normd::test {

// A valid problem drawn from the whole cross of pass, kind, type, layout,
// strides, mode, activation and outputs, with up to about `elements` in x.
// Every third seed also draws from GELU, scale_offset, the addend and lengths.
// `packed` keeps to what the tuned paths mostly take with no repacking.
Example RandomExample(uint64_t seed, int64_t elements, bool packed);

}  // namespace normd::test

#endif  // TESTS_SUPPORT_RANDOM_EXAMPLE_H_
