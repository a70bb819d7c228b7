// Cuts groups of rows into bands, so that group sizes never have to visit the host.
//
// One block runs. Each thread takes a run of groups, and learns from the others where its rows and
// its bands start. Bands that are left over are empty.
#pragma once

#include "gpu/kernel/arrays.h"

typedef BandArguments Arguments;

struct Shared {
  int64_t rows[kThreads];
  int64_t bands[kThreads];
};

INLINE void put_band(DEVICE uint8_t* bands, int64_t index, Band band) {
  put(bands, 3 * index, band.first);
  put(bands, 3 * index + 1, band.count);
  put(bands, 3 * index + 2, band.matrix);
}

/// Gives the index after the last band written.
INLINE int64_t cut(DEVICE uint8_t* bands, int64_t index, Band group, int64_t height) {
  for (int64_t done = 0; done < group.count; done += height) {
    put_band(bands, index++, {group.first + done, least(height, group.count - done), group.matrix});
  }
  return index;
}

INLINE void run(Thread self, SHARED Shared& shared, ARGUMENTS Arguments& given,
                const DEVICE uint8_t* sizes, DEVICE uint8_t* bands, DEVICE uint8_t* fault) {
  const int64_t share = pieces(given.groups, kThreads);
  const int64_t begin = self.index * share;
  const int64_t end = least(begin + share, given.groups);
  const int64_t too_many = given.rows + 1;
  const bool whole = given.height == 0;

  int64_t own_rows = 0;
  int64_t own_bands = 0;
  for (int64_t group = begin; group < end; ++group) {
    const int64_t size = get_integer(sizes, int(given.sizes_dtype), group);
    const int64_t count = size < 0 ? too_many : least(size, too_many);
    own_rows = least(own_rows + count, too_many);
    if (!whole) own_bands += pieces(count, int(given.height));
  }
  shared.rows[self.index] = own_rows;
  shared.bands[self.index] = own_bands;
  wait_for_block();

  int64_t first = 0;
  int64_t index = 0;
  int64_t all_rows = 0;
  int64_t all_bands = 0;
  for (int other = 0; other < kThreads; ++other) {
    if (other == self.index) {
      first = all_rows;
      index = all_bands;
    }
    all_rows += shared.rows[other];
    all_bands += shared.bands[other];
  }

  const bool spoilt = all_rows > given.rows;
  if (spoilt && self.index == 0) put(fault, 0, int32_t(kBadGroupSizes));
  for (int64_t group = begin; group < end; ++group) {
    const int64_t size = spoilt ? 0 : get_integer(sizes, int(given.sizes_dtype), group);
    const int64_t matrix = group - given.first_local;
    const bool held = matrix >= 0 && matrix < given.locals;
    if (!whole) {
      index = cut(bands, index, {first, size, held ? matrix : int64_t(kOtherRows)}, given.height);
    } else if (held) {
      put_band(bands, matrix, {first, size, spoilt ? int64_t(kSpoiltRows) : matrix});
    }
    first += size;
  }
  if (whole) return;

  const int64_t start = spoilt ? 0 : all_rows;
  const int64_t used = spoilt ? 0 : all_bands;
  for (int64_t i = self.index; used + i < given.bands; i += kThreads) {
    const int64_t row = least(start + i * given.height, given.rows);
    const int64_t matrix = spoilt ? int64_t(kSpoiltRows) : int64_t(kOtherRows);
    put_band(bands, used + i, {row, least(given.height, given.rows - row), matrix});
  }
}
