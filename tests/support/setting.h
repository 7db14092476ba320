#ifndef TESTS_SUPPORT_SETTING_H_
#define TESTS_SUPPORT_SETTING_H_

#include <cstdlib>

#include "absl/strings/numbers.h"

namespace normd::test {

// The number in an environment variable.
inline int Setting(const char* name, int absent) {
  const char* text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing sets any.
  int value = 0;
  return text != nullptr && absl::SimpleAtoi(text, &value) ? value : absent;
}

}  // namespace normd::test

#endif  // TESTS_SUPPORT_SETTING_H_
