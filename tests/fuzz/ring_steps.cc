#include "tests/fuzz/ring_steps.h"

#include <random>

#include "tests/fuzz/target.h"

namespace tensorlend::internal::fuzz {
namespace {

std::string WriteSteps(const std::vector<Step>& steps) {
  std::string bytes;
  for (const Step& step : steps) bytes += BytesOf(step);
  return bytes;
}

}  // namespace

std::vector<Step> ReadSteps(std::string_view input) {
  constexpr size_t kMostSteps = 48;
  std::vector<Step> steps(std::min(input.size() / sizeof(Step), kMostSteps));
  Input bytes(input);
  for (Step& step : steps) step = bytes.Take<Step>();
  return steps;
}

std::vector<std::string> SeedSteps() {
  using enum Step::Action;
  // A group's member that does not acknowledge, and a lossy receiver.
  const std::string start = WriteSteps({{kOpenReceiver, 20},
                                        {kOpenReceiver, 9},
                                        {kReceiveByCopy},
                                        {kSend, 5},
                                        {kReceive},
                                        {kSend, 3},
                                        {kRequest, 4}});
  const std::string end = WriteSteps({{kReceive},
                                      {kReceive, 13},
                                      {kReceiveByCopy, 3},
                                      {kCloseReceiver, 4},
                                      {kSettle, 15},
                                      {kSend, 2},
                                      {kOpenReceiver, 4},
                                      {kReceive, 8},
                                      {kStats},
                                      {kSettle, 15},
                                      {kFinish},
                                      {kReceive, 1}});
  std::vector<std::string> seeds = {start + end};
  for (uint8_t area = 0; area < Step::kAreas; ++area) {
    seeds.push_back(start);
    seeds.back() += BytesOf(Step{kOverwrite, area, 0, 1, 1 << 17}) + end;
  }
  // Each word of a manifest. A block's offset once gave an unaligned tensor.
  for (uint32_t word = 0; word < 12; ++word) {
    seeds.push_back(WriteSteps({{kOpenReceiver},
                                {kReceiveByCopy},
                                {kSend, 5},
                                {kOverwrite, Step::kDescriptions, 0, word, 1},
                                {kReceive},
                                {kReceiveByCopy},
                                {kSettle, 12}}));
  }
  return seeds;
}

std::string MutateSteps(std::string_view input, unsigned seed) {
  std::mt19937_64 random(seed);
  // Below `limit`, and most often far below it.
  const auto small = [&](uint64_t limit) {
    return random() % (1 + (random() % limit));
  };
  Step fresh = {.action = static_cast<uint8_t>(random() % Step::kActions),
                .how = static_cast<uint8_t>(random())};
  if (fresh.action == Step::kOverwrite || random() % 2 == 0) {
    fresh = {
        .how = random() % 3 == 0 ? uint8_t{Step::kDescriptions} : fresh.how,
        .row = static_cast<uint16_t>(small(random() % 4 == 0 ? 40 : 5)),
        .word = static_cast<uint32_t>(small(32)),
        .flipped_bits = (random() % 8 == 0 ? random() : 1 + small(8))
                        << (random() % 2 == 0 ? small(20) : random() % 64)};
  }

  std::vector<Step> steps = ReadSteps(input);
  const uint64_t choice = steps.empty() ? 0 : random() % 8;
  const auto anywhere = [&](size_t beyond) {
    return steps.begin() +
           static_cast<ptrdiff_t>(random() % (steps.size() + beyond));
  };
  if (choice < 4) steps.insert(anywhere(1), fresh);
  if (choice == 4) steps.erase(anywhere(0));
  if (choice == 5) std::iter_swap(anywhere(0), anywhere(0));
  if (choice == 6) steps.insert(anywhere(1), Step(*anywhere(0)));
  if (choice == 7) {
    Step& step = *anywhere(0);
    step.action == Step::kOverwrite ? void(step = fresh)
                                    : void(step.how = fresh.how);
  }
  return WriteSteps(steps);
}

}  // namespace tensorlend::internal::fuzz
