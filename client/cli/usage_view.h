// The daemon's statistics as text and as JSON. These are pure functions.
#ifndef TENSORLEND_CLIENT_CLI_USAGE_VIEW_H_
#define TENSORLEND_CLIENT_CLI_USAGE_VIEW_H_

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/time/time.h"
#include "client/cli/text.h"
#include "tensorlend/client.h"

namespace tensorlend::cli {

// The statistics of a while ago, against which rates are measured. A channel
// that they lack, or that has been made anew since, has no rate.
struct Earlier {
  Stats stats;
  absl::Duration ago;
};

// Totals, devices, clients and channels, with at most `max_rows` of each of the
// last two.
std::string RenderUsage(const Stats& now, const Earlier& earlier = {},
                        size_t max_rows = SIZE_MAX);
Json UsageJson(const Stats& now, const Earlier& earlier = {});

std::string RenderChannels(const Stats& now, const Earlier& earlier = {},
                           size_t max_rows = SIZE_MAX);
Json ChannelsJson(const Stats& now, const Earlier& earlier = {});

}  // namespace tensorlend::cli

#endif  // TENSORLEND_CLIENT_CLI_USAGE_VIEW_H_
