// What the driver's calls cost the host under the modelled clock, in seconds. Others measured them.
#pragma once

namespace lowtide::sim::price {

// For each handle, whatever its size: the dearer of the figures that vAttention (ASPLOS 2025) and kvcached's
// benchmark on an A100 report for 2 MiB handles.
inline constexpr double kCreate = 193e-6;
inline constexpr double kMap = 2e-6;
inline constexpr double kSetAccess = 38e-6;
inline constexpr double kUnmap = 34e-6;
inline constexpr double kRelease = 23e-6;

// Plain memory is charged as one handle, which favours an allocator that uses it.
inline constexpr double kAllocate = kCreate + kMap + kSetAccess;
inline constexpr double kFree = kUnmap + kRelease;

// Reports range from 0.35 to 0.5 s for a GiB.
inline constexpr double kPinByte = 0.5 / (1 << 30);

// Assumed, not measured.
inline constexpr double kQueueCopy = 5e-6;

}  // namespace lowtide::sim::price
