// Multiplies by a 2 x 32 weight that is in MLX's 4-bit layout.
#include <packmul/packmul.h>

#include <array>
#include <cstdint>
#include <iostream>

int main() try {
  using packmul::DType;

  // Eight codes to a word, the first in the low bits. A weight is code * scale + bias.
  const std::array<uint32_t, 8> codes{0x76543210, 0xFEDCBA98, 0x76543210, 0xFEDCBA98,
                                      0x11111111, 0x11111111, 0x33333333, 0x33333333};
  const std::array<float, 2> scales{0.5F, 2};
  const std::array<float, 2> biases{-1, 0};
  const packmul::QuantizedTensor weight =
      packmul::from_tensors("mlx",
                            {{"weight", {codes.data(), DType::kUInt32, {2, 4}}},
                             {"scales", {scales.data(), DType::kFloat32, {2, 1}}},
                             {"biases", {biases.data(), DType::kFloat32, {2, 1}}}},
                            {.format = "affine4", .group_size = 32});

  std::array<float, 32> x{};
  x.fill(1);
  std::array<float, 2> y{};
  packmul::linear({x.data(), DType::kFloat32, {1, 32}}, weight,
                  {y.data(), DType::kFloat32, {1, 2}});
  std::cout << y[0] << ' ' << y[1] << '\n';  // 88 128
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
