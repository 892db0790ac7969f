#include "ops/image/filter.hpp"

#include <algorithm>
#include <cmath>

#include "core/layout.hpp"

namespace forebay::detail {

void Filter::build(const WindowAxis& axis, int reduction) {
  const PixelRange bounds{axis.source.begin / reduction,
                          (axis.source.end + reduction - 1) / reduction};
  const double origin = static_cast<double>(axis.source.begin) / reduction;
  const double step =
      static_cast<double>(axis.source.size()) / reduction / static_cast<double>(axis.resized);
  const double support = std::max(step, 1.0);
  const auto centre_at = [&](std::int64_t pixel) {
    return origin + (static_cast<double>(pixel) + 0.5) * step;
  };
  const auto reach_of = [&](std::int64_t pixel) {
    const double edge = centre_at(pixel) + 0.5;  // so that truncating rounds
    return PixelRange{std::max(bounds.begin, static_cast<std::int64_t>(edge - support)),
                      std::min(bounds.end, static_cast<std::int64_t>(edge + support))};
  };

  const PixelRange lit{std::max<std::int64_t>(axis.kept.begin, 0),
                       std::min(axis.kept.end, axis.resized)};
  const auto output_for = [&](std::int64_t pixel) {
    return static_cast<std::size_t>(axis.reversed ? axis.kept.end - 1 - pixel
                                                  : pixel - axis.kept.begin);
  };
  outputs = static_cast<std::size_t>(axis.kept.size());
  needed = {reach_of(lit.begin).begin, reach_of(lit.end - 1).end};
  first.assign(round_up(outputs, kGroup), 0);
  taps.assign(first.size(), 0);
  for (std::int64_t pixel = lit.begin; pixel < lit.end; ++pixel) {
    const PixelRange reach = reach_of(pixel);
    first[output_for(pixel)] = static_cast<std::int32_t>(reach.begin - needed.begin);
    taps[output_for(pixel)] = static_cast<std::int32_t>(reach.size());
  }
  pairs = divide_up(static_cast<std::size_t>(*std::max_element(taps.begin(), taps.end())), 2);
  weights.assign(first.size() * pairs * 2, 0);

  for (std::int64_t pixel = lit.begin; pixel < lit.end; ++pixel) {
    const std::size_t output = output_for(pixel);
    const double start = static_cast<double>(needed.begin + first[output]) + 0.5 - centre_at(pixel);
    const auto weight = [&](int tap) { return std::max(support - std::abs(start + tap), 0.0); };
    double total = 0;
    for (int tap = 0; tap < taps[output]; ++tap) total += weight(tap);
    // Rounding the running sum keeps the total exact, however many and small the weights are.
    const double unit = kWhole / total;
    std::int16_t* to = weights.data() + place_of(output);
    double sum = 0;
    int given = 0;
    for (int tap = 0; tap < taps[output]; ++tap) {
      sum += weight(tap);
      const int due = (static_cast<int>(sum * unit * 2) + 1) / 2;
      to[tap / 2 * kPairStep + tap % 2] = static_cast<std::int16_t>(due - given);
      given = due;
    }
  }
}

}  // namespace forebay::detail
