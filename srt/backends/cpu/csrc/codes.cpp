// Puts quantized weights into panels, and reads single rows back.
#include "codes.h"

#include "thread_pool.h"

namespace alula {
namespace {

using ByteVec = uint8_t __attribute__((vector_size(sizeof(BitVec))));

// Where one output's part of a block lies.
struct Place {
  Format format;
  uint8_t* block;
  int column;  // the output's, in its panel

  Place(const QuantizedWeight& weight, int64_t output, int64_t index)
      : format(weight.format),
        block(weight.panels + output / kPanelWidth * weight.panel_bytes() + index * format.block_bytes()),
        column(output % kPanelWidth) {}

  uint8_t* scale() const { return block + column * format.scale_bytes(); }
  Float16* zero() const { return (Float16*)block + kPanelWidth + column; }
  uint8_t* strip(int64_t index) const { return block + format.header_bytes() + index * format.strip_bytes(); }
  uint8_t& multiple(int index) const { return strip(index / 2)[index % 2 * kPanelWidth + column]; }
  uint8_t& fp8(int64_t input) const { return strip(0)[input * kPanelWidth + column]; }
  // This output's lane of a strip's stored vectors. The output kLanes further on shares it.
  uint8_t* lane(int64_t index) const { return strip(index) + format.multiples_bytes() + column % kLanes * 4; }
  int field(int line) const { return 2 * line + column / kLanes; }
};

// What is taken from a code of 7 bits, so that it is stored as it is multiplied.
uint8_t change_of(const Format& format) { return format.bits == 7 ? 64 : 0; }

// codes: [outputs, `stride`], from the strip's first column on.
void put_strip(const Format& format, const uint8_t* codes, int64_t stride, int outputs, uint8_t* to) {
  if (format.levels == Levels::kFp8) {
    for (int output = 0; output < outputs; ++output)
      for (int column = 0; column < kStrip; ++column) to[column * kPanelWidth + output] = codes[output * stride + column];
    return;
  }
  uint32_t lines[kStrip / 4][kPanelWidth];
  const uint32_t padding = change_of(format) * kEachByte;  // stored as zeros, whose products cannot overflow
  for (int output = 0; output < kPanelWidth; ++output)
    for (int line = 0; line < kStrip / 4; ++line)
      lines[line][output] = output < outputs ? load_as<uint32_t>(codes + output * stride + 4 * line) : padding;

  const int bits = format.code_bits();
  BitVec stored{};
  for (int index = 0, filled = 0; index < kStrip / 2; ++index) {
    const auto field = (BitVec)(load_as<ByteVec>(&lines[index / 2][index % 2 * kLanes]) - change_of(format));
    const uint32_t low = (0xff >> filled) * kEachByte;
    stored |= (field & low) << filled;
    if (filled + bits >= 8) {
      std::memcpy(to, &stored, sizeof stored), to += sizeof stored;
      stored = (field & ~low) >> (8 - filled);
    }
    filled = (filled + bits) % 8;
  }
}

// index: of the output's block in the source
void put_factors(const Codes& source, int64_t index, const Place& place) {
  const Format& format = place.format;
  if (format.levels == Levels::kFp8) *(float*)place.scale() = ((const float*)source.scales)[index];
  else if (format.levels == Levels::kFp4) *place.scale() = ((BitVec)splat(((const Float16*)source.scales)[index]))[0] >> 23;
  else *(Float16*)place.scale() = ((const Float16*)source.scales)[index];
  if (format.has_zeros) *place.zero() = source.zeros[index];
  for (int i = 0; i < 16 * format.is_nested; ++i) place.multiple(i) = source.multiples[16 * index + i];
}

// As Parts.expand in srt/weights/quantized.py, to the bit.
void expand_strip(const Place& place, int64_t strip, float (&weights)[kStrip]) {
  const Format& format = place.format;
  if (format.levels == Levels::kFp8) {
    uint8_t codes[kStrip];
    for (int i = 0; i < kStrip; ++i) codes[i] = place.fp8(strip * kStrip + i);
    for (int i = 0; i < kStrip; i += 2 * kLanes) {
      const auto [low, high] = load_fp8(codes + i);
      const float scale = load_as<float>(place.scale());
      store(weights + i, low * 256 * scale), store(weights + i + kLanes, high * 256 * scale);
    }
    return;
  }
  const float scale = format.levels == Levels::kFp4 ? std::bit_cast<float>(*place.scale() << 23)
                                                    : splat(load_as<Float16>(place.scale()))[0];
  const float second = format.has_zeros ? splat(*place.zero())[0] : 0;
  const float zero = format.has_zeros && !format.is_nested ? second : format.middle();
  const auto word = [lane = place.lane(strip)](int at) { return load_as<uint32_t>(lane + at * sizeof(IntVec)); };
  for (int line = 0; line < kStrip / 4; ++line) {
    float step = scale, minimum = 0;
    if (format.is_nested) {
      const uint8_t byte = place.multiple(2 * strip + 4 * line / format.group_size);
      if (!format.has_zeros) step *= int8_t(byte);
      else if (format.group_size == 16) step *= byte & 15, minimum = second * (byte >> 4);
      else step *= byte, minimum = second * place.multiple(2 * strip + 1);
    }
    const uint32_t field = field_of(format.code_bits(), place.field(line), word);
    for (int i = 0; i < 4; ++i) {
      const uint8_t code = (field >> 8 * i) + change_of(format);
      weights[4 * line + i] = (format.levels == Levels::kEven ? code - zero : level_of(format.levels, code)) * step - minimum;
    }
  }
}

}  // namespace

void pack_codes(const Codes& source, const QuantizedWeight& weight) {
  parallel_for(ceil_div(weight.outputs, kPanelWidth), [&](int64_t panel) {
    std::fill_n(weight.panels + panel * weight.panel_bytes(), weight.panel_bytes(), 0);
    const int64_t first = panel * kPanelWidth, outputs = std::min<int64_t>(kPanelWidth, weight.outputs - first);
    const Format format = weight.format;
    for (int64_t block = 0; block < weight.blocks; ++block) {
      Place place(weight, first, block);
      for (; place.column < outputs; ++place.column) put_factors(source, (first + place.column) * weight.blocks + block, place);
      const uint8_t* codes = source.codes + first * weight.columns() + block * format.block_size();
      for (int64_t strip = 0; strip < format.block_size() / kStrip; ++strip, codes += kStrip)
        put_strip(format, codes, weight.columns(), outputs, place.strip(strip) + format.multiples_bytes());
    }
  });
}

void quantized_embed(Indices token_ids, const QuantizedWeight& weight, Matrix out) {
  check_indices(token_ids, weight.outputs, "token id");
  const int64_t strips = weight.format.block_size() / kStrip;
  parallel_for(out.rows, [&](int64_t row) {
    for (int64_t strip = 0; strip < weight.blocks * strips; ++strip) {
      float weights[kStrip];
      expand_strip({weight, token_ids[row], strip / strips}, strip % strips, weights);
      for (int i = 0; i < kStrip; ++i)
        if (const int64_t input = weight.input_of(strip * kStrip + i); input >= 0) out[row][input] = weights[i];
    }
  });
}

}  // namespace alula
