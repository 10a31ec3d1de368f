// What each adapter reports of itself. A figure that comes from firmware, and so is
// not in the driver, is marked as assumed.
#include "layer.h"

static const struct profile profiles[] = {
	{.name = "plain", .adapter = NO_ADAPTER},
	// ConnectX-6 Dx: mlx5_ib_query_device. Assumed: log_max_qp_sz 15, log_max_cq_sz 22,
	// log_max_msg 30 and read depths of 16. max_wr is as kernels without
	// mlx5_ib_calc_max_qp_wr report it.
	{"mlx5", MLX5_PF, .vendor = 0x02c9, .part = 0x101d, .max_wr = 32768, .max_cqe = (1 << 22) - 1,
	 .max_send_sge = 30, .max_recv_sge = 32, .max_read_sge = 30, .max_responder = 16, .max_initiator = 16,
	 .max_inline = 828, .max_message = 1 << 30},
	// Its virtual function, with max_wr as mlx5_ib_calc_max_qp_wr reports it.
	{"mlx5-vf", MLX5_VF, .vendor = 0x02c9, .part = 0x101e, .max_wr = 8192, .max_cqe = (1 << 22) - 1,
	 .max_send_sge = 30, .max_recv_sge = 32, .max_read_sge = 30, .max_responder = 16, .max_initiator = 16,
	 .max_inline = 828, .max_message = 1 << 30},
	// E810, in each of its modes: irdma_query_device, irdma_sc_dev_init and icrdma_init_hw.
	{"irdma", IRDMA_ROCE, .vendor = 0x8086, .part = 0x1592, .max_wr = 4063, .max_cqe = 1048574,
	 .max_send_sge = 13, .max_recv_sge = 13, .max_read_sge = 13, .max_responder = 127, .max_initiator = 255,
	 .max_inline = 101, .max_message = 0x7fffffff},
	{"irdma-iwarp", IRDMA_IWARP, .vendor = 0x8086, .part = 0x1592, .max_wr = 4063, .max_cqe = 1048574,
	 .max_send_sge = 13, .max_recv_sge = 13, .max_read_sge = 13, .max_responder = 127, .max_initiator = 255,
	 .max_inline = 101, .max_message = 0x7fffffff},
	// BCM57508: bnxt_re_query_device and bnxt_qplib_get_dev_attr. Assumed: the queues' depths.
	{"bnxt_re", BNXT_RE, .vendor = 0x14e4, .part = 0x1750, .max_wr = 65534, .max_cqe = 1048575,
	 .max_send_sge = 6, .max_recv_sge = 6, .max_read_sge = 6, .max_responder = 126, .max_initiator = 126,
	 .max_inline = 96, .max_message = 1u << 31},
	// T6: c4iw_query_device, c4iw_alloc and t4.h.
	{"cxgb4", CXGB4, .vendor = 0x1425, .part = 0x6407, .max_wr = 8189, .max_cqe = 65518,
	 .max_send_sge = 17, .max_recv_sge = 4, .max_read_sge = 1, .max_responder = 32, .max_initiator = 32,
	 .max_inline = 280, .max_message = 0xffffffff},
	// Omni-Path: hfi1_fill_device_attr and rvt_query_port.
	{"hfi1", HFI1, .vendor = 0x1175, .part = 0x24f0, .max_wr = 0x3fff, .max_cqe = 0x2fffff,
	 .max_send_sge = 96, .max_recv_sge = 96, .max_read_sge = 96, .max_responder = 16, .max_initiator = 255,
	 .max_inline = 0, .max_message = 1u << 31},
	// mana_ib_query_device and mana_ib_query_port, which set no vendor and no largest
	// message. max_cqe is max_wr. Assumed: every other figure.
	{"mana", MANA, .vendor = 0, .part = 0, .max_wr = 16384, .max_cqe = 16384,
	 .max_send_sge = 15, .max_recv_sge = 15, .max_read_sge = 15, .max_responder = 16, .max_initiator = 16,
	 .max_inline = 0, .max_message = 0},
};

const struct profile *find_profile(const char *name)
{
	for (size_t i = 0; i < LENGTH(profiles); i++)
		if (strcmp(profiles[i].name, name) == 0)
			return &profiles[i];
	return NULL;
}

// The device beneath has to do the work, so its own limits on segments and reads
// count too.
static int query_device(struct rule *rule, struct ibv_context *context, struct ibv_device_attr *attr)
{
	int error = NEXT(ibv_query_device, context, attr);
	if (error)
		return error;
	attr->vendor_id = profile->vendor;
	attr->vendor_part_id = profile->part;
	attr->max_qp_wr = profile->max_wr;
	attr->max_cqe = MIN(attr->max_cqe, profile->max_cqe);
	// ib_uverbs_query_device reports the smaller of the two queues' limits.
	attr->max_sge = MIN(attr->max_sge, MIN(profile->max_send_sge, profile->max_recv_sge));
	attr->max_sge_rd = MIN(attr->max_sge_rd, profile->max_read_sge);
	attr->max_qp_rd_atom = MIN(attr->max_qp_rd_atom, profile->max_responder);
	attr->max_qp_init_rd_atom = MIN(attr->max_qp_init_rd_atom, profile->max_initiator);
	return 0;
}

static int query_port(struct rule *rule, struct ibv_context *context, uint8_t port, void *attr)
{
	int error = NEXT(ibv_query_port, context, port, attr);
	if (!error)
		((struct ibv_port_attr *)attr)->max_msg_sz = profile->max_message;
	return error;
}

RULE(report_profile, .source = "each driver's query_device and query_port", .adapters = EVERY_ADAPTER,
     .ibv_query_device = query_device, .ibv_query_port = query_port)
