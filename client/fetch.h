// Getting tensors out of the daemon.
#ifndef TENSORLEND_CLIENT_FETCH_H_
#define TENSORLEND_CLIENT_FETCH_H_

#include <string_view>

#include "client/link.h"
#include "tensorlend/client.h"

namespace tensorlend::internal {

// Client::Get, or with `take`, Client::Take.
absl::StatusOr<Value> Fetch(Link& link, std::string_view key,
                            const GetOptions& options, bool take);

}  // namespace tensorlend::internal

#endif  // TENSORLEND_CLIENT_FETCH_H_
