// Choosing the guesses that a step checks.
//
// A guess only adds a row. The token at each position is still chosen from the model's own logits
// by that position's own draw, and a row counts only if the guesses before it were those tokens.
// So nothing here can change a token, and it is free to go by the clock.
#pragma once

#include <span>

#include "decoder/engine.h"
#include "decoder/job.h"

namespace packmul::detail::lm {

struct Speculation {
  Engine& model;
  const Pace& pace;
  Engine* draft;  ///< Or null.
  /// The most rows of the draft model's in one of its steps, for each job.
  int64_t draft_rows;
  /// Checks every guess, whatever it costs.
  bool eager;
};

/// For jobs that are decoding, with one row each. Gives them guesses, and a row for each guess that
/// should raise the tokens a second of them all.
void speculate(const Speculation& speculation, std::span<Job* const> jobs);

}  // namespace packmul::detail::lm
