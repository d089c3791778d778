#include "diagnosis/explain.h"

#include "base/text.h"

namespace lowtide {
namespace {

std::string name_of(Label label, const Owners& owners) {
  return printable(owners.name_of(label.owner)) + " (" + std::string(lowtide::name_of(label.phase)) + ")";
}

std::string card_line(const CardUsage& card) {
  return "\nThe card: " + format_bytes(card.live) + " live, " + format_bytes(card.stranded()) +
         " stranded by live blocks and pools, " + format_bytes(card.idle) + " idle, " +
         format_bytes(card.outside()) + " outside this allocator (CUDA itself, libraries, other processes).";
}

std::string owners_line(const std::vector<Usage>& usage, const Owners& owners) {
  constexpr size_t kShown = 5;
  std::string line;
  for (size_t i = 0; i < std::min(usage.size(), kShown) && usage[i].now.bytes > 0; ++i) {
    line += (i == 0 ? "\nLargest owners: " : ", ") + name_of(usage[i].label, owners) + " " +
            format_bytes(usage[i].now.bytes);
  }
  return line.empty() ? line : line + ".";
}

std::string leak_line(const std::vector<Leak>& leaks, size_t leaked, const Owners& owners) {
  const Leak& leak = leaks.front();
  std::string line = (leak.confidence == Confidence::kSuspect ? "\nLikely leak: " : "\nLeak: ") +
                     name_of(leak.label, owners) + " has kept " +
                     format_bytes(static_cast<size_t>(leak.bytes_per_step)) + " per step since step " +
                     std::to_string(leak.first_step) + ", " + format_bytes(leak.holding.bytes) + " in all";
  if (!leak.explanation.empty()) line += "; " + leak.explanation;
  if (leaks.size() > 1) {
    line += ". With " + std::to_string(leaks.size() - 1) + " more that keep growing, it is " +
            format_bytes(leaked);
  }
  return line + ". lowtide.report() has the details.";
}

std::string cause_line(const CardUsage& card, size_t requested, size_t leaked, size_t this_iteration) {
  const size_t lacking = minus_or_zero(card.live + requested, minus_or_zero(card.usable(), card.stranded()));
  if (requested > card.allowed) return "\nThis one tensor is simply too large for the memory allowed.";
  if (leaked > 0 && leaked >= lacking) return "\nWithout the leak, this allocation would fit.";
  if (card.live + card.stranded() + requested <= card.allowed && card.outside() > card.total / 8) {
    return "\nIt would fit but for the memory outside this allocator: look for other processes on this card.";
  }
  // A few stranded chunks are always there, and are no cause worth naming.
  if (card.live + requested <= card.usable() && card.stranded() > card.allowed / 16)
    return "\nIt would fit but for the memory that is stranded.";
  if (this_iteration + requested >= lacking && this_iteration + requested > card.live / 8) {
    return "\nNo leak explains it: this iteration alone needs " + format_bytes(this_iteration + requested) +
           " or more, so the batch is simply too large.";
  }
  return "\nNo leak explains it, and a smaller batch would gain little: most memory is from earlier "
         "iterations.";
}

}  // namespace

std::string explain(const Refusal& refusal, const Survey& survey, const Owners& owners) {
  if (refusal.reason == Reason::kSubAllocator)
    return "\nThe memory pool's custom allocator refused the request.";
  const CardUsage& card = refusal.card;
  size_t leaked = 0;
  for (const Leak& leak : survey.leaks) leaked += leak.holding.bytes;
  // A suspect is worth naming only where it matters.
  std::vector<Leak> leaks = survey.leaks;
  if (leaked < card.live / 16)
    std::erase_if(leaks, [](const Leak& leak) { return leak.confidence == Confidence::kSuspect; });
  std::string text = card_line(card) + owners_line(survey.usage, owners);
  if (!leaks.empty()) text += leak_line(leaks, leaked, owners);
  if (survey.blocks > 0 || card.live == 0)
    text += cause_line(card, refusal.requested, leaks.empty() ? 0 : leaked, survey.born_in_this_iteration);
  return text;
}

}  // namespace lowtide
