#include <lowtide/lowtide.h>

#include <iostream>

int main() {
  constexpr int kDevice = 0;
  lowtide::configure("limit:8GiB");
  const lowtide::Scope scope("buffers");

  void* block = lowtide::allocate(size_t{3} << 20, kDevice);
  if (block == nullptr) return 1;
  for (const lowtide::Owner& owner : lowtide::owners(kDevice)) {
    std::cout << owner.name << ' ' << owner.bytes << '\n';
  }
  lowtide::free(block);
  std::cout << lowtide::statistics(kDevice).live_bytes << '\n';
}
