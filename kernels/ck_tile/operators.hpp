// CK's pipeline and epilogue for the instance's constants, and the arguments of a launch.

namespace instance {

// Every operand is dense. Mirrored by `Arguments` in workbench/families/ck_tile/library.py.
struct Arguments {
    const Input* a;
    const Input* b;
    Output* out;
    const float* a_scale;
    const float* b_scale;
    const Output* bias;
    const Output* row_bias;
    const Output* residual;
    int m, n, k;
    int stride_a, stride_b;
};

using Shape = ck::TileGemmShape<ck::sequence<tile_m, tile_n, tile_k>,
                                ck::sequence<warp_m, warp_n, warp_k>,
                                ck::sequence<warp_tile_m, warp_tile_n, warp_tile_k>>;

// Workgroups go to an MI300's eight dies in turn. This order gives each die's L2 neighbouring tiles.
constexpr int dies = 8, tile_rows_per_group = 4;
using Partitioner = ck::GemmSpatiallyLocalTilePartitioner<Shape, dies, tile_rows_per_group>;

constexpr bool transpose_c = false, sparse = false, raw_stores = false;
using Traits = ck::TileGemmUniversalTraits<pad_m, pad_n, pad_k, double_lds, LayoutA, LayoutB, RowMajor,
                                           transpose_c, sparse, persistent>;
using Pipeline = PipelineOf<ck::UniversalGemmPipelineProblem<Input, Input, Accumulator, Shape, Traits, scheduler>>;

constexpr auto store = split_k == 1 ? ck::memory_operation_enum::set : ck::memory_operation_enum::atomic_add;

// The epilogue is given fp32 sums, and takes from its input type only how they lie across the lanes.
// That is the same for an int8 instruction and the fp16 one of its shape.
using EpilogueInput = std::conditional_t<std::is_integral_v<Accumulator>, ck::half_t, Input>;
constexpr int wave_groups = 1;
using Nothing = ck::tuple<>;
using Identity = ck::element_wise::PassThrough;

using Epilogue = std::conditional_t<
    cshuffle,
    ck::CShuffleEpilogue<ck::CShuffleEpilogueProblem<
        EpilogueInput, EpilogueInput, Nothing, float, Output, Nothing, RowMajor, Identity, tile_m, tile_n,
        warp_m, warp_n, warp_tile_m, warp_tile_n, warp_tile_k, transpose_c, store, wave_groups,
        (store_vector < 8), store_vector>>,
    ck::DefaultGemm2DEpilogue<ck::DefaultGemm2DEpilogueProblem<
        EpilogueInput, EpilogueInput, Nothing, float, Output, Nothing, RowMajor, Identity, tile_m, tile_n,
        pad_m, pad_n, warp_tile_m, warp_tile_n, warp_tile_k, transpose_c, raw_stores, store>>>;

using Universal = ck::UniversalGemmKernel<Partitioner, Pipeline, Epilogue>;

}  // namespace instance
