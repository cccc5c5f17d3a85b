// The JSON of `/cluster`, as `src/report` writes it. Only the type checker reads this file.

interface Status {
  coordinator: string;
  term: number;
  nodes: ClusterNode[];
  links: Link[];
  models: Model[];
}

interface ClusterNode {
  name: string;
  state: "joining" | "ready" | "paused" | "incompatible" | "lost";
  version: string;
  memory_bytes: number;
  planned_bytes: number;
  threads: number;
  cpu: string;
  gpus: Gpu[];
  detail: string;
}

interface Gpu {
  name: string;
  memory_bytes: number;
  planned_bytes: number;
  /** Why the GPU is not used, if it is not. */
  detail: string;
}

interface Link {
  from: string;
  to: string;
  round_trip_ms: number;
  bytes_per_second: number | null;
}

interface Model {
  name: string;
  state: "loading" | "ready" | "unavailable";
  detail: string;
  protected: boolean;
  predicted_tokens_per_second: number;
  context: number;
  kv_type: string;
  stages: Stage[];
  expert_workers: ExpertHolder[];
  progress: Progress[];
  unused: { node: string; reason: string }[];
  notes: string[];
  activity: { running: number; queued: number; free_pages: number; total_pages: number } | null;
  work: Work | null;
}

interface Stage {
  node: string;
  device: string;
  /** The first layer, and one past the last. */
  layers: [number, number];
  weight_bytes: number;
  experts: ExpertHolder | null;
  /** The devices that share each of the layers. There is at least one. */
  ranks: Rank[];
}

interface Rank {
  node: string;
  device: string;
  /** The shares of a stage's ranks add up to 1. */
  share: number;
}

interface ExpertHolder {
  node: string;
  device: string;
  experts: number;
  hit_rates: { pinned: number; lru: number; disk: number } | null;
}

interface Progress {
  node: string;
  activity: string;
  done_bytes: number;
  total_bytes: number;
}

/** Sums since the plan began to serve. */
interface Work {
  output_tokens: number;
  decode_steps: number;
  compute_us: number[];
  gather_us: number[];
  transfer_us: number;
  expert_transfer_us: number;
  queued_us: number;
}

interface ExpertUsage {
  /** The selection counts, by layer and then by expert. */
  selections: number[][];
  coverage: { bytes: number; curve: CoveragePoint[]; budgets: { 80: CoveragePoint } } | null;
}

interface CoveragePoint {
  experts: number;
  bytes: number;
  coverage: number;
  held_out: number | null;
}

interface ChatChunk {
  choices: {
    delta: { content?: string | null; reasoning_content?: string };
    finish_reason: string | null;
  }[];
  timings?: Timings;
}

interface Timings {
  cache_n: number;
  prompt_n: number;
  predicted_n: number;
  predicted_ms: number;
  draft_n: number;
  draft_n_accepted: number;
}
