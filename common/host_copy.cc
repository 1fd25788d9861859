#include "common/host_copy.h"

#include <algorithm>
#include <cstring>

namespace tensorlend::internal {
namespace {

struct Axis {
  int64_t count;
  int64_t from;  // Strides in bytes.
  int64_t to;
};
using Axes = absl::InlinedVector<Axis, 6>;

// The source's axes, outermost first, with neighbours merged where one stride
// covers both. Never empty.
Axes MergedAxes(const View& source) {
  const Dims& shape = source.spec.shape;
  const Dims compact = CompactStrides(shape);
  const int64_t item = ItemSize(source.spec.dtype);
  Axes axes;
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] == 1) continue;
    const int64_t to = compact[i] * item;
    const int64_t from =
        source.byte_strides.empty() ? to : source.byte_strides[i];
    if (!axes.empty() && axes.back().from == from * shape[i]) {
      axes.back() = {axes.back().count * shape[i], from, to};
    } else {
      axes.push_back({shape[i], from, to});
    }
  }
  if (axes.empty()) axes.push_back({1, item, item});
  return axes;
}

// Calls `visit(from, to)` with the offsets of each position of `axes`.
template <typename Visit>
void ForEach(absl::Span<const Axis> axes, int64_t from, int64_t to,
             const Visit& visit) {
  if (axes.empty()) return visit(from, to);
  const Axis axis = axes.front();
  for (int64_t i = 0; i < axis.count; ++i) {
    ForEach(axes.subspan(1), from + (i * axis.from), to + (i * axis.to), visit);
  }
}

// Copies a plane in tiles that fit the cache, with the longer side of a tile
// innermost, so that transposes and short rows (RGB pixels) are both quick.
template <size_t kItem>
void CopyPlane(Axis outer, Axis inner, const std::byte* from, std::byte* to) {
  constexpr int64_t kShortRow = 8;
  constexpr int64_t kOuterTile = 32;
  constexpr int64_t kInnerTile = 256;
  if (inner.count < kShortRow && outer.count > inner.count) {
    std::swap(outer, inner);
  }
  for (int64_t o0 = 0; o0 < outer.count; o0 += kOuterTile) {
    const int64_t o1 = std::min(o0 + kOuterTile, outer.count);
    for (int64_t i0 = 0; i0 < inner.count; i0 += kInnerTile) {
      const int64_t i1 = std::min(i0 + kInnerTile, inner.count);
      for (int64_t o = o0; o < o1; ++o) {
        const std::byte* row_from = from + (o * outer.from);
        std::byte* row_to = to + (o * outer.to);
#pragma GCC unroll 8
        for (int64_t i = i0; i < i1; ++i) {
          std::memcpy(row_to + (i * inner.to), row_from + (i * inner.from),
                      kItem);
        }
      }
    }
  }
}

auto* PlaneCopier(int64_t item) {
  switch (item) {
    case 1:
      return &CopyPlane<1>;
    case 2:
      return &CopyPlane<2>;
    case 4:
      return &CopyPlane<4>;
    case 8:
      return &CopyPlane<8>;
    default:
      return &CopyPlane<16>;
  }
}

void CopyStrided(const View& source, std::byte* target) {
  constexpr int64_t kMinMemcpyBytes = 32;
  const int64_t item = ItemSize(source.spec.dtype);
  Axes axes = MergedAxes(source);
  const Axis inner = axes.back();
  axes.pop_back();
  if (inner.from == item && inner.count * item >= kMinMemcpyBytes) {
    ForEach(axes, 0, 0, [&](int64_t from, int64_t to) {
      std::memcpy(target + to, source.data + from, inner.count * item);
    });
    return;
  }
  // Pair the target's innermost axis with the source's tightest other one.
  Axis outer = {1, 0, 0};
  if (!axes.empty()) {
    auto* tightest = std::ranges::min_element(
        axes, {}, [](const Axis& axis) { return std::abs(axis.from); });
    outer = *tightest;
    axes.erase(tightest);
  }
  auto* copy_plane = PlaneCopier(item);
  ForEach(axes, 0, 0, [&](int64_t from, int64_t to) {
    copy_plane(outer, inner, source.data + from, target + to);
  });
}

void PackNibbles(const View& source, std::byte* target) {
  // Elements are visited in order, so `to` counts them.
  ForEach(MergedAxes(source), 0, 0, [&](int64_t from, int64_t to) {
    const std::byte nibble = source.data[from] & std::byte{0xf};
    target[to / 2] = to % 2 == 0 ? nibble : target[to / 2] | (nibble << 4);
  });
}

}  // namespace

void CopyCompact(const View& source, std::byte* target) {
  const Spec& spec = source.spec;
  if (spec.nbytes == 0) return;
  if (source.padded) return PackNibbles(source, target);
  if (source.byte_strides.empty()) {
    std::memcpy(target, source.data, spec.nbytes);
  } else {
    CopyStrided(source, target);
  }
  if (source.byte_swapped) {
    const int64_t width = ItemAlignment(spec.dtype);
    for (std::byte* at = target; at < target + spec.nbytes; at += width) {
      std::reverse(at, at + width);
    }
  }
}

}  // namespace tensorlend::internal
