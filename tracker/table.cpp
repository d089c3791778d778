#include "tracker/table.h"

#include <algorithm>
#include <map>
#include <string_view>

namespace lowtide {
namespace {

std::string without_numbers(std::string_view owner) {
  std::string name;
  for (size_t begin = 0, end = 0; begin <= owner.size(); begin = end + 1) {
    end = std::min(owner.find('.', begin), owner.size());
    const std::string_view part = owner.substr(begin, end - begin);
    const bool is_number = begin != 0 && !part.empty() && part.find_first_not_of("0123456789") == part.npos;
    name.append(begin != 0 ? "." : "").append(is_number ? "*" : part);
  }
  return name;
}

// Leaves the `most` largest, and returns the rest, summed under the names and phases that `rename` gives.
template <class Rename>
std::vector<Row> take_rest(std::vector<Row>& rows, size_t most, const Rename& rename) {
  std::ranges::stable_sort(rows, std::greater(), [](const Row& row) { return row.holding.bytes; });
  std::map<std::pair<std::string, Phase>, size_t> places;
  std::vector<Row> sums;
  for (size_t index = most; index < rows.size(); ++index) {
    const auto [place, is_new] = places.try_emplace(rename(rows[index]), sums.size());
    if (is_new) sums.push_back({place->first.first, place->first.second});
    sums[place->second].holding += rows[index].holding;
    sums[place->second].overage += rows[index].overage;
  }
  rows.resize(std::min(most, rows.size()));
  return sums;
}

}  // namespace

std::vector<Row> abridged(std::vector<Row> rows, size_t most) {
  std::vector<Row> layers =
      take_rest(rows, most, [](const Row& row) { return std::pair(without_numbers(row.owner), row.phase); });
  const std::vector<Row> others = take_rest(
      layers, most, [](const Row&) { return std::pair<std::string, Phase>("(others)", Phase::kOther); });
  rows.insert(rows.end(), layers.begin(), layers.end());
  rows.insert(rows.end(), others.begin(), others.end());
  return rows;
}

}  // namespace lowtide
