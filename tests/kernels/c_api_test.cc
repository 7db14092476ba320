// libnormd.so, on the CPU. kernels/c/example.c also runs it on a GPU.

#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <cstring>
#include <thread>

#include "normd/normd.h"

namespace {

using testing::ElementsAre;
using testing::FloatEq;
using testing::HasSubstr;

struct Array {
  explicit Array(std::vector<int64_t> extents, std::vector<float> first = {})
      : shape(std::move(extents)), values(std::move(first)) {
    int64_t size = 1;
    for (const int64_t extent : shape) size *= extent;
    values.resize(size);
    tensor = {values.data(),
              {kDLCPU, 0},
              static_cast<int>(shape.size()),
              {kDLFloat, 32, 1},
              shape.data()};
  }

  std::vector<int64_t> shape;
  std::vector<float> values;
  DLTensor tensor{};
};

using Tensors = std::vector<normd_tensor>;

// Plans with one list and runs with another, and returns the error's message, if there is one.
std::string Call(const normd_descriptor& descriptor, const Tensors& planned, const Tensors& given) {
  normd_plan* made = nullptr;
  if (normd_plan_create(&descriptor, planned.data(), planned.size(), &made) != NORMD_OK)
    return normd_last_error();
  const std::unique_ptr<normd_plan, decltype(&normd_plan_destroy)> plan(made, normd_plan_destroy);
  std::vector<char> workspace(normd_plan_workspace_bytes(made));
  const normd_status status =
      normd_plan_run(made, given.data(), given.size(), workspace.data(), workspace.size(), nullptr);
  return status == NORMD_OK ? "" : normd_last_error();
}

std::string Call(const normd_descriptor& descriptor, const Tensors& tensors) {
  return Call(descriptor, tensors, tensors);
}

TEST(CApiTest, AddsAndLeavesPaddingOut) {
  normd_descriptor descriptor = NORMD_DESCRIPTOR_INIT;
  descriptor.kind = NORMD_KIND_INSTANCE;
  descriptor.epsilon = 12;
  descriptor.scale_offset = 1;
  const Array x({1, 1, 3}, {1, 5, NAN}), addend({1, 1, 1}, {10}), scale({1}, {3});
  const Array y({1, 1, 3}), sum({1, 1, 3});
  int64_t length = 2, samples = 1;
  const DLTensor lengths{&length, {kDLCPU, 0}, 1, {kDLInt, 64, 1}, &samples};
  const Tensors tensors = {{NORMD_X, &x.tensor},         {NORMD_ADDEND, &addend.tensor},
                           {NORMD_SCALE, &scale.tensor}, {NORMD_LENGTHS, &lengths},
                           {NORMD_Y, &y.tensor},         {NORMD_SUM, &sum.tensor}};
  ASSERT_EQ(Call(descriptor, tensors), "");
  EXPECT_THAT(sum.values, ElementsAre(11, 15, 0));
  EXPECT_THAT(y.values, ElementsAre(FloatEq(-2), FloatEq(2), 0));

  // A caller that was built before scale_offset has no such field.
  descriptor.size = offsetof(normd_descriptor, scale_offset);
  ASSERT_EQ(Call(descriptor, tensors), "");
  EXPECT_THAT(y.values, ElementsAre(FloatEq(-1.5), FloatEq(1.5), 0));
  length = 4;
  EXPECT_THAT(Call(descriptor, tensors), testing::HasSubstr("lengths[0] is 4"));
  EXPECT_THAT(y.values, ElementsAre(FloatEq(-1.5), FloatEq(1.5), 0));
}

TEST(CApiTest, TrainsAndUpdatesRunningStatisticsInPlace) {
  normd_descriptor descriptor = NORMD_DESCRIPTOR_INIT;
  descriptor.mode = NORMD_MODE_TRAINING;
  descriptor.epsilon = 12;
  descriptor.momentum = 0.5;
  const Array x({2, 1}, {1, 5}), y({2, 1}), mean({1}), inv_variance({1});
  const Array running_mean({1}, {7}), running_variance({1}, {2});
  const Tensors both = {{NORMD_X, &x.tensor},
                        {NORMD_SAVED_MEAN, &mean.tensor},
                        {NORMD_SAVED_INV_VARIANCE, &inv_variance.tensor}};
  Tensors forward = both;
  forward.insert(forward.end(), {{NORMD_Y, &y.tensor},
                                 {NORMD_RUNNING_MEAN, &running_mean.tensor},
                                 {NORMD_RUNNING_VARIANCE, &running_variance.tensor}});
  ASSERT_EQ(Call(descriptor, forward), "");
  EXPECT_THAT(y.values, ElementsAre(FloatEq(-0.5), FloatEq(0.5)));
  EXPECT_FLOAT_EQ(running_mean.values[0], 5);
  EXPECT_FLOAT_EQ(running_variance.values[0], 5);

  descriptor.pass = NORMD_PASS_BACKWARD;
  const Array dy({2, 1}, {0, 8}), dx({2, 1}), dscale({1});
  Tensors backward = both;
  backward.insert(backward.end(),
                  {{NORMD_DY, &dy.tensor}, {NORMD_DX, &dx.tensor}, {NORMD_DSCALE, &dscale.tensor}});
  ASSERT_EQ(Call(descriptor, backward), "");
  EXPECT_THAT(dx.values, ElementsAre(FloatEq(-0.75), FloatEq(0.75)));
  EXPECT_FLOAT_EQ(dscale.values[0], 4);
}

TEST(CApiTest, BadInputGetsAMessageThatNamesTheCause) {
  const normd_descriptor good = NORMD_DESCRIPTOR_INIT;
  const Array x({2, 3}), y({2, 3}), longer({2, 4}), mean({2});
  const Tensors tensors = {{NORMD_X, &x.tensor}, {NORMD_Y, &y.tensor}};
  const auto with_x = [&](const auto& change) {
    DLTensor changed = x.tensor;
    change(changed);
    return Call(good, {{NORMD_X, &changed}, {NORMD_Y, &y.tensor}});
  };
  EXPECT_THAT(with_x([](DLTensor& t) { t.dtype.code = kDLInt; }), HasSubstr("x has DLPack's type"));
  EXPECT_THAT(with_x([](DLTensor& t) { t.ndim = 99; }), HasSubstr("x has 99 axes"));
  EXPECT_THAT(with_x([](DLTensor& t) { t.data = nullptr; }), HasSubstr("x has no buffer"));
  EXPECT_THAT(with_x([](DLTensor& t) { t.device = {kDLCUDA, 0}; }), HasSubstr("another device"));
  EXPECT_THAT(Call(good, {{NORMD_X, &x.tensor}}), HasSubstr("no output"));
  EXPECT_THAT(Call(good, {{NORMD_X, &x.tensor}, {NORMD_Y, &x.tensor}}), HasSubstr("y overlaps x"));
  EXPECT_THAT(Call(good, {{NORMD_X, &x.tensor}, {NORMD_Y, &longer.tensor}}),
              HasSubstr("y is float32 [2, 4]"));
  EXPECT_THAT(Call(good, {{NORMD_X, &x.tensor}, {NORMD_SAVED_MEAN, &mean.tensor}}),
              HasSubstr("saved_mean is float32 [2]"));
  EXPECT_THAT(Call(good, tensors, {{NORMD_X, &longer.tensor}, {NORMD_Y, &y.tensor}}),
              HasSubstr("x is float32 [2, 4]"));
  EXPECT_THAT(Call(good, tensors, {{NORMD_X, &x.tensor}}), HasSubstr("y is missing"));
  EXPECT_THAT(Call({}, tensors), HasSubstr("NORMD_DESCRIPTOR_INIT"));
  normd_descriptor bad = good;
  const int number = 77;
  std::memcpy(&bad.kind, &number, sizeof(number));
  EXPECT_THAT(Call(bad, tensors), HasSubstr("descriptor.kind is 77"));
}

TEST(CApiTest, AGpuThatIsNotThereIsUnavailable) {
  const normd_descriptor descriptor = NORMD_DESCRIPTOR_INIT;
  Array x({2, 3});
  x.tensor.device = {kDLCUDA, 999};
  const Tensors tensors = {{NORMD_X, &x.tensor}, {NORMD_Y, &x.tensor}};
  normd_plan* plan = nullptr;
  EXPECT_EQ(normd_plan_create(&descriptor, tensors.data(), 2, &plan), NORMD_UNAVAILABLE);
  EXPECT_THAT(normd_last_error(), HasSubstr("cuda:999"));
}

TEST(CApiTest, ALaterReleasesDescriptorWorksUnlessItUsesANewField) {
  struct {
    normd_descriptor known = NORMD_DESCRIPTOR_INIT;
    int64_t added = 0;
  } later;
  later.known.size = sizeof(later);
  const Array x({2, 3}), y({2, 3});
  const Tensors tensors = {{NORMD_X, &x.tensor}, {NORMD_Y, &y.tensor}};
  EXPECT_EQ(Call(later.known, tensors), "");
  later.added = 1;
  EXPECT_THAT(Call(later.known, tensors), HasSubstr("newer than normd"));
}

TEST(CApiTest, ThreadsAndTheChildOfAForkGetTheSameBits) {
  normd_descriptor descriptor = NORMD_DESCRIPTOR_INIT;
  descriptor.cpu_threads = 3;
  Array x({16, 8, 4096});
  for (size_t i = 0; i < x.values.size(); ++i) x.values[i] = static_cast<float>(i % 97);
  const auto normalize = [&] {
    const Array y(x.shape);
    EXPECT_EQ(Call(descriptor, {{NORMD_X, &x.tensor}, {NORMD_Y, &y.tensor}}), "");
    return y.values;
  };
  const std::vector<float> expected = normalize();
  {
    std::vector<std::jthread> threads(4);
    for (std::jthread& thread : threads)
      thread = std::jthread([&] { EXPECT_TRUE(normalize() == expected); });
  }
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(normalize() == expected ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
